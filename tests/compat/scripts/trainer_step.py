"""The benchmark's slime-style step, on a small model. It checks the losses itself."""

from collections import defaultdict

from benchmarks import trainer
from benchmarks.plan import Options
from benchmarks.reader import Reader

reader = Reader()
losses = trainer.run(reader, Options(repeats=2, shrink=16), defaultdict(list))
reader.close()
assert losses == sorted(set(losses), reverse=True), f"the model did not learn: {losses}"
