"""One call of `fit`: epochs, validation, callbacks and the history."""

import contextlib
import functools
import itertools
import sys
import threading
from typing import Any

from nnx.errors import DivergenceError
from nnx.runtime.progress import Report
from nnx.training.callbacks import Callback, FitContext, Model, named
from nnx.training.history import History
from nnx.training.learner import Learner
from nnx.training.prepare import FitData
from nnx.training.recovery import Recovery
from nnx.training.trainer import Trainer


class Fitter:
    """Runs a model's calls of `fit`, and keeps what one leaves for the next."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._variables = learner, learner.variables
        self.history = History()
        self._contexts: dict[int, FitContext] = {}
        self._recovery = Recovery(learner)
        """A blow-up may last for several calls, and only the first has the weights from before."""

    @property
    def context(self) -> FitContext | None:
        """What callbacks can ask about the call that is under way on this thread."""
        return self._contexts.get(threading.get_ident())

    def note_change(self) -> None:
        """A change between calls of `fit` makes the next one a new run, with nothing to finish."""
        if self.context is None:
            self._learner.forget_report()

    def fit(
        self,
        model: Model,
        data: FitData,
        epochs: int,
        callbacks: list[Callback],
        progress: bool | None,
    ) -> History:
        """Train for `epochs`. `model` is only for the callbacks."""
        variables = self._variables
        trainer = Trainer(self._learner, data.source, self._recovery)
        earlier, outer, thread = self.history, self.context, threading.get_ident()
        history = self.history = History(variables.progress.epoch + 1)
        try:
            with variables.training_lock:
                self._recovery.resume()
                by_name = named(callbacks, self._names())
                scores = self._score_names(data, callbacks)
                self._contexts[thread] = FitContext(by_name, data.scored_rows, scores)
            for callback in by_name.values():
                callback.on_start(model)
            if outer or not self._finish_last_epoch(model, by_name, data, earlier):
                self._run_epochs(model, by_name, data, trainer, history, epochs, progress)
            # Built-in callbacks first, so that the user's see the weights that they put back.
            for callback in sorted(by_name.values(), key=lambda x: x.fit_stage == 0):
                callback.on_end(model)
        except BaseException as error:
            if isinstance(error, DivergenceError):
                history.forget_after(variables.progress.epoch)
            self._record(history)
            raise
        finally:
            self._contexts.pop(thread, None)
            if outer:  # a callback called `fit`, and the run that it is part of goes on
                self._contexts[thread], self.history = outer, earlier
            with variables.training_lock:
                self._recovery.release()
        if self._learner.ranks.size > 1 and epochs:
            self._learner.prepare(data.source.structure)  # for callbacks that ran on rank 0 alone
        self._end_run()
        return history

    def _run_epochs(
        self,
        model: Model,
        callbacks: dict[str, Callback],
        data: FitData,
        trainer: Trainer,
        history: History,
        epochs: int,
        progress: bool | None,
    ) -> None:
        variables, ranks = self._variables, self._learner.ranks
        is_watched = ranks.any("callbacks", bool(callbacks)) or data.validate is not None
        total = None if data.source.steps is None else data.source.steps * epochs
        with _progress_bar(progress if ranks.rank == 0 else False, total) as bar:
            tick = None if bar is None else bar.update
            for number in range(1, epochs + 1):
                with variables.training_lock:
                    scores = trainer.train(None, tick)
                    # Otherwise the next loss will show any weight that is not finite.
                    if is_watched or number == epochs:
                        trainer.recovery.check()
                    if data.validate is not None:
                        scores |= {f"val_{name}": x for name, x in data.validate().items()}
                    report = Report(scores, callbacks, data.checksums)
                    trainer.count_epoch(report)
                    epoch = variables.progress.epoch
                history.record(epoch, scores)
                if bar is not None:
                    bar.set_description(f"epoch {epoch}", refresh=False)
                    bar.set_postfix(scores, refresh=False)
                stops = False
                if callbacks:
                    stops = _show(model, report, callbacks)
                    history.record(epoch, report.scores())
                if ranks.any("the end of an epoch", stops):
                    break

    def _finish_last_epoch(
        self, model: Model, callbacks: dict[str, Callback], data: FitData, history: History
    ) -> bool:
        """Show an interrupted run's last epoch to callbacks that missed it. True if one stops."""
        variables, stops = self._variables, False
        report = variables.progress.report
        if report is not None and report.checksums == data.checksums:
            waiting = report.waiting()
            stops = _show(model, report, {k: x for k, x in callbacks.items() if k in waiting})
            if variables.progress.epoch in history.epochs:
                self._record(history)
        stops = self._learner.ranks.any("the start of training", stops)
        if not stops:
            self._learner.forget_report()
        return stops

    def _record(self, history: History) -> None:
        progress = self._variables.progress
        if progress.report is not None and progress.epoch >= history.first_epoch:
            history.record(progress.epoch, progress.report.scores())

    def _end_run(self) -> None:
        """The next call is a new run, with nothing to finish."""
        states, in_use = self._variables.progress.callbacks, self._names()
        kept = {name: x for name, x in states.items() if x.outlasts_fit or name in in_use}
        self._variables.update(report=None, callbacks=kept)

    def _names(self) -> set[str]:
        """Of the callbacks in other calls of `fit`: on other threads, or around this one."""
        return {name for context in list(self._contexts.values()) for name in context.callbacks}

    def _score_names(self, data: FitData, callbacks: list[Callback]) -> list[str] | None:
        """None if a callback of the user's may add to them."""
        if any(callback.fit_stage == 0 for callback in callbacks):
            return None
        recipe = self._learner.recipe
        losses = ["loss", *self._learner.network.need_built().forward.losses]
        names = [*losses, *(metric.name for metric in recipe.metrics)]
        if data.validate is not None:
            tested = [*losses, *(metric.name for metric in recipe.test_metrics)]
            names += [f"val_{name}" for name in tested]
        return names


def _show(model: Model, report: Report, callbacks: dict[str, Callback]) -> bool:
    """Call each callback's `on_epoch`. Returns whether any asks to stop."""
    stops = False
    for _, group in itertools.groupby(callbacks.items(), lambda item: item[1].fit_stage):
        stage = dict(group)
        for callback in stage.values():
            callback.before_stage(model, report.scores())
        for name, callback in stage.items():
            stops |= report.show(name, functools.partial(callback.on_epoch, model))
    return stops


def _progress_bar(progress: bool | None, total: int | None) -> Any:
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not progress:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm

    return tqdm(total=total, unit="step", dynamic_ncols=True)
