"""Where a run keeps what."""

from pathlib import Path


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self.recipe = self.root / "recipe.yaml"
        self.metrics = self.root / "metrics.jsonl"
        self.data = self.root / "data"
        self.checkpoints = self.root / "checkpoints"
        self.drafter = self.root / "drafter"
        self.eval = self.root / "eval"
        self.export = self.root / "export"

    @staticmethod
    def holding(drafter: Path) -> "RunFolder":
        """The run that a drafter folder lies in. Any other folder is taken for the run itself."""
        parent = RunFolder(drafter.resolve().parent)
        return parent if parent.drafter == drafter.resolve() else RunFolder(drafter)
