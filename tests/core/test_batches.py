import numpy as np
import pytest

from pipeline.core.batches import Batch, read_batches, write_batches


@pytest.mark.parametrize(("bytes_a_file", "files"), [(0, 7), (48, 3), (10**6, 1)])
def test_batches_come_back_however_they_share_files(tmp_path, bytes_a_file, files):
    batches = (Batch(str(n), {"b": np.array([n]), "a": np.array([-n])}, 1, 1) for n in range(7))
    assert write_batches(tmp_path, batches, bytes_a_file) == 7
    assert len(list(tmp_path.glob("*.safetensors"))) == files
    found = [
        [array.item() for array in each.arrays.values()] for each in read_batches(tmp_path, slice(1, None, 2))
    ]
    assert found == [[1, -1], [3, -3], [5, -5]]
