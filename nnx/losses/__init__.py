"""What training minimises, and the other scores that it reports."""
