"""What `gather` does with rows that are not of one shape, and with Hugging Face's datasets."""

import pytest
import torch

import nbddp


def generated():
    return torch.full((2, 3 + nbddp.rank()), nbddp.rank())


def test_the_advice_for_sequences_of_different_lengths_works(two):
    error = two.error(lambda: nbddp.gather({"ids": generated()}))
    assert "as a list: list(value['ids'])" in error and "[value['ids']]" in error
    rows, _ = two.run(lambda: [row.tolist() for row in nbddp.gather(list(generated()))])
    assert rows == [[0] * 3] * 2 + [[1] * 4] * 2
    assert two.run(lambda: [tuple(part.shape) for part in nbddp.gather([generated()])])[0] == [(2, 3), (2, 4)]


@pytest.mark.slow
def test_datasets_are_concatenated(three, tmp_path):
    def work():
        import datasets

        features = datasets.Features({"x": datasets.Value("int64"), "y": datasets.ClassLabel(names=["no", "yes"])})
        whole = datasets.Dataset.from_dict({"x": range(5), "y": [0, 1, 0, 1, 0]}, features).with_format("torch")
        cache = tmp_path / f"{nbddp.rank()}.arrow"
        part = nbddp.shard(whole).map(lambda row: {"x": row["x"] * 2}, cache_file_name=str(cache))
        cache.unlink()  # as for a rank on another machine
        splits = datasets.DatasetDict(all=part, few=nbddp.shard(whole.select([4])), none=whole.select([]))
        found = nbddp.gather(splits)
        assert type(found) is datasets.DatasetDict and found["all"].features == features
        with pytest.raises(ValueError, match="list of columns"):
            nbddp.gather(part.remove_columns("y") if nbddp.rank() else part)
        return found["all"][:]["x"].tolist(), found["few"][:]["x"].tolist(), found["none"].num_rows

    assert three.run(work) == [([0, 2, 4, 6, 8], [4], 0)] * 3
