"""The release of nnx."""

VERSION = "0.2.0"
