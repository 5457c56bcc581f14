import dataclasses
import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding

from mfu_monitor.batches import count_values, inspect, sequences_per_example
from tests.support.helpers import ids


@dataclasses.dataclass(slots=True)
class Fields:
    labels: torch.Tensor
    input_ids: torch.Tensor


class Plain:
    def __init__(self):
        self.src, self.tgt = ids(), ids(4, 5)


Pair = namedtuple("Pair", "target source")
classes = torch.randint(10, (4,))
images = torch.randn(4, 3, 8, 8)

BATCHES = {
    "tensor": (ids(), 4, 32),
    "numpy": (ids().numpy(), 4, 32),
    "inputs and targets": ((ids(), ids()), 4, 32),
    "labels first": ([classes, ids()], 4, 32),
    "dict": ({"labels": ids(), "input_ids": ids(), "position_ids": ids(), "token_type_ids": ids()}, 4, 32),
    "dict with own names": ({"y": ids(4, 3), "x": ids()}, 4, 32),
    "named tuple": (Pair(ids(4, 3), ids()), 4, 32),
    "dataclass": (Fields(classes, ids()), 4, 32),
    "object": (Plain(), 4, 32),
    "BatchEncoding": (BatchEncoding({"input_ids": ids(), "attention_mask": torch.ones(4, 8)}), 4, 32),
    "multiple choice": ({"input_ids": torch.ones(4, 3, 8, dtype=torch.long)}, 4, 96),
    "preference pairs": ({"chosen_input_ids": ids(), "rejected_input_ids": ids(4, 6)}, 4, 56),
    "prompt beside its text": ({"prompt_input_ids": ids(4, 3), "input_ids": ids()}, 4, 32),
    "combined loaders": ({"a": {"input_ids": ids()}, "b": {"input_ids": ids(2, 8)}}, 6, 48),
    "packed": ({"input_ids": ids()[0], "cu_seqlens": torch.tensor([0, 3, 5, 8])}, 3, 8),
    "PackedSequence": (pack_sequence([ids()[0], ids()[0, :3]]), 2, 11),
    "encoder-decoder": ({"input_ids": ids(), "decoder_input_ids": ids(4, 3)}, 4, 32),
    "images and text": ({"pixel_values": torch.randn(9, 3, 8, 8), "input_ids": ids()}, 4, 32),
    "images": ((images, classes), 4, None),
    "byte images": ((torch.zeros(4, 64, dtype=torch.uint8), classes), 4, None),
    "segmentation": ((images, torch.zeros(4, 8, 8, dtype=torch.long)), 4, None),
    "labels in a column": ({"label": classes[:, None], "image": images}, 4, None),
    "multi-label features": ((torch.randn(4, 7), ids()), 4, None),
    "list of images": (
        ([torch.randn(3, 8, 9), torch.randn(3, 5, 6)], [{"boxes": torch.ones(7, 4)}] * 2),
        2,
        None,
    ),
    "bare list of images": ([torch.randn(3, 8, 9), torch.randn(3, 5, 6)], 2, None),
    "sources and targets": ([torch.randn(3, 8, 9), torch.randn(3, 5, 9)], 3, None),
    "list of spectrograms": ({"audio": [torch.randn(n, 80) for n in (50, 60, 70)]}, 3, None),
    "list of equal clips": (([torch.randn(50, 80)] * 4, classes), 4, None),
    "bare list of clips": ([torch.randn(n, 80) for n in (50, 60, 70, 80, 90)], 5, None),
    "transitions": ([torch.randn(32, n) for n in (17, 6, 1, 17)], 32, None),
    "one spectrogram and its audio": ([torch.randn(1, 80, 32), torch.randn(1, 1, 8192)], 1, None),
    "two views": (([images, images], classes), 4, None),
    "ids as lists": ({"input_ids": ids(4, 16).tolist()}, 4, None),
    "graphs": ({"edge_index": ids(2, 30), "x": torch.randn(11, 5), "ptr": torch.tensor([0, 4, 11])}, 2, None),
    "classes alone": (classes, 4, None),
    "strings": (["a", "b", "c"], 3, None),
    "nothing": (None, None, None),
}


@pytest.mark.parametrize("case", BATCHES)
def test_samples_and_tokens(case):
    batch, samples, tokens = BATCHES[case]
    info, _ = inspect(batch)
    assert [None if math.isnan(n) else n for n in (info.samples, info.tokens)] == [samples, tokens]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.sampled_from([bool, np.int64, np.float32]))
def test_unpadded_tokens_are_the_sum_of_the_lengths(lengths, dtype):
    mask = torch.from_numpy((np.arange(9) < np.array(lengths)[:, None]).astype(dtype))
    info, arrays = inspect({"input_ids": ids(len(lengths), 9), "attention_mask": mask})
    _, unpadded = count_values(info, arrays)
    assert (info.tokens, float(unpadded)) == (9 * len(lengths), sum(lengths))


@pytest.mark.parametrize(
    ("batch", "each"),
    [
        ({"input_ids": ids(4)}, 2),
        ({"input_ids": ids(2)}, 1),
        ({"input_ids": ids(1)}, 1),
        ({"chosen_input_ids": ids(2), "rejected_input_ids": ids(2)}, 1),
        ({"input_ids": ids(1), "cu_seq_lens_q": torch.tensor([0, 2, 4, 6, 8])}, 1),
        ({"pixel_values": images}, 1),
    ],
)
def test_only_stacked_rows_of_tokens_are_several_sequences_an_example(batch, each):
    assert sequences_per_example(batch, examples=2) == each


def test_a_square_mask_is_not_padding():
    info, _ = inspect({"input_ids": ids(), "attention_mask": torch.ones(4, 1, 8, 8)})
    assert info.masks == ()


@pytest.mark.parametrize(
    ("positions", "mask", "documents"),
    [
        ([0, 1, 2, 0, 1, 0, 1, 2], None, 3),
        ([0, 1, 2, 0, 1, 0, 0, 0], None, 2),
        ([0, 1, 2, 3, 4, 1, 1, 1], None, 1),
        ([1, 1, 1, 0, 1, 2, 0, 1], None, 2),
        ([0, 0, 0, 0, 1, 2, 3, 4], None, 1),
        ([0, 1, 2, 3, 4, 0, 1, 2], [1, 1, 1, 1, 1, 0, 0, 0], 1),
        ([0, 1, 2, 0, 1, 2, 0, 1], [0, 0, 0, 1, 1, 1, 1, 1], 2),
    ],
)
def test_documents_that_only_positions_mark_are_samples_and_padding_is_none(positions, mask, documents):
    batch = {"input_ids": ids(2, 8), "position_ids": torch.tensor([positions] * 2)}
    if mask:
        batch["attention_mask"] = torch.tensor([mask] * 2)
    samples, _ = count_values(*inspect(batch))
    assert samples == 2 * documents
