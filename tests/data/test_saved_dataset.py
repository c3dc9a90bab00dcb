"""`drafthead data --save-dataset` gives what is trained on, in a form that is a source again."""

import datasets

from drafthead.data.reader import read_conversations
from drafthead.data.shards import DataFolder
from support import tiny


def test_the_dataset_holds_the_targets_replies_and_reads_as_a_source(cli, recipe_file, target, tmp_path):
    texts = tiny.prompts(12, seed=5)
    source = tiny.write_jsonl(tmp_path / "s.jsonl", [{"turns": [text, " ban ?"]} for text in texts])
    command = ["data", recipe_file, f"output={tmp_path / 'run'}", f"data.sources={source}", "data.validation_samples=2"]
    for place in ("run/data", "run", "shared"):
        refused = cli(*command, f"data.folder={tmp_path / 'shared/replies'}", "--save-dataset", tmp_path / place)
        assert "keeps its own files" in refused.err
    assert cli(*command, "--save-dataset", tmp_path / "saved").code == 0

    saved = datasets.load_from_disk(tmp_path / "saved")
    for split in DataFolder.SPLITS:
        stored = [
            document for shard in DataFolder(tmp_path / "run/data").shards(split) for document in shard.documents()
        ]
        assert [document for row in saved[split] for document in row["sequences"]] == [
            {"input_ids": document.tokens.tolist(), "loss_mask": document.supervised.tolist()} for document in stored
        ]
    conversations = read_conversations(tmp_path / "saved")
    assert len(conversations) == len(saved["train"]) > 0
    for conversation, row in zip(conversations, saved["train"], strict=True):
        assert [message.role for message in conversation.messages] == ["user", "assistant"] * 2
        answer = conversation.messages[-1].content.strip()
        assert answer
        assert answer in target.tokenizer.decode(row["sequences"][-1]["input_ids"])

    again = cli(*command, "--save-dataset", tmp_path / "saved")
    assert (again.code, "is not empty" in again.err) == (2, True)
