"""Where a run keeps what."""

from pathlib import Path

from drafthead.files import user_path

TRAINING_RECORD = "training.json"  # among the checkpoints


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = user_path(root)
        self.recipe = self.root / "recipe.yaml"
        self.metrics = self.root / "metrics.jsonl"
        self.data = self.root / "data"
        self.checkpoints = self.root / "checkpoints"
        self.drafter = self.root / "drafter"
        self.eval = self.root / "eval"
        self.export = self.root / "export"
        self.replaced = self.root / "replaced"

    def parts(self) -> list[Path]:
        return [path for name, path in vars(self).items() if name != "root"]

    @staticmethod
    def holding(drafter: Path) -> "RunFolder":
        """The run that a drafter folder or an export lies in. Any other folder is taken for the run itself."""
        folder = user_path(drafter).resolve()
        if (run := RunFolder(folder.parent)).drafter == folder:
            return run
        run = RunFolder(folder.parent.parent)
        return run if run.export == folder.parent else RunFolder(drafter)
