"""One task's training runs, each kept in the cache once it is done, and what is measured on them."""

import functools
import json
import timeit

import jax
import numpy as np

import eaic_jax as eaic
from benchmarks.study.criteria import CRITERIA, held_out


class Runs:
    def __init__(self, task, mnist, cache):
        self.task, (self.data, self.test) = task, task.load(mnist)
        self.folder = cache / task.name.lower().replace(" ", "-").replace(",", "")
        self.folder.mkdir(parents=True, exist_ok=True)

    def _recipe(self, design):
        task = self.task
        recipe = {"optimizer": task.optimizer, "penalties": [design.penalty], "epochs": design.epochs}
        return functools.partial(task.make, design, self.data), recipe | {"batch_size": task.batch_size}

    def train(self, design, data):
        make, recipe = self._recipe(design)
        (model,) = eaic.train(make, data, **recipe).values()
        return model

    def holdout(self, design):
        """The loss on a tenth of the rows, of a model trained on the rest."""
        held = np.random.default_rng(1).permutation(self.data.rows) < self.data.rows // 10
        rest, tenth = (eaic.Data(*self.data.in_memory.take(np.flatnonzero(rows))) for rows in (~held, held))
        return float(
            eaic.compare({"": self.train(design, rest)}, rest, by="aic", test=tenth).to_frame().test_loss.iloc[0]
        )

    def five_fold(self, design):
        make, recipe = self._recipe(design)
        (result,) = eaic.cross_validate(make, self.data, 5, **recipe).values()
        return result.loss

    def model(self, design):
        path = self.folder / f"{design.name}.safetensors"
        if not path.exists():
            eaic.save(self.train(design, self.data), path)
        return eaic.load(path, like=self.task.make(design, self.data, jax.random.key(0)))

    def _cached(self, name, make):
        path = self.folder / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(make()))
        return json.loads(path.read_text())

    def _refitting(self):
        return {"10% holdout": self.holdout, "5-fold": self.five_fold}

    def record(self, design):
        """One model's design, criteria and held-out figures."""
        model = self.model(design)
        refits = self._cached(design.name, lambda: {name: run(design) for name, run in self._refitting().items()})
        values = {name: criterion(model, self.data) for name, criterion in CRITERIA.items()}
        return design._asdict() | values | refits | held_out(model, self.data, self.test)

    def costs(self, design):
        """Each criterion's time over that of training the model, both once compiled."""

        def seconds(run, *, warm_up, times):
            run(warm_up)
            return min(timeit.repeat(lambda: run(design), number=1, repeat=times))

        model, short = self.model(design), design._replace(epochs=1)
        training = seconds(lambda each: self.train(each, self.data), warm_up=short, times=2)
        jobs = {
            name: lambda _, criterion=criterion: criterion(model, self.data) for name, criterion in CRITERIA.items()
        }
        found = {name: seconds(job, warm_up=None, times=2) for name, job in jobs.items()}
        found |= {name: seconds(job, warm_up=short, times=1) for name, job in self._refitting().items()}
        return {name: each / training for name, each in found.items()}
