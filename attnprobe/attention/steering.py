"""Steering: turns biases, target masses and position shifts into changes to each attention layer.

`AttentionProbe`, the transformers engine and `attnprobe.steer` all steer through this module. A forward pass
may hold the rows of several sequences, and each sequence has its own `SequenceSteering`.

A *row* is one query token. A *span* is a named set of tokens, and its *mass* is the sum of a row's attention
weights on them. A *target* is a mass to reach, for which the bias is solved in each layer.

Whatever does not depend on the layer is worked out once, and goes to the device once for all layers, because
a copy in every layer would make the host wait for the GPU.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnprobe.attention.layer import LayerCall
from attnprobe.attention.logit_edits import MAX_BIAS, KeyBias, KeyMove
from attnprobe.attention.rope import KeyRotation
from attnprobe.attention.spans import Range, SpanTable

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
LayerEdit = Callable[[LayerCall], None]  # It sets a call's bias and moved keys, before the call is computed.


@dataclass(frozen=True, slots=True)
class PositionShift:
    """Makes the rows from `first_position` on read a span's keys as if they stood `distance` positions later."""

    span: str
    distance: int
    first_position: int


@dataclass(frozen=True, slots=True)
class SequenceSteering:
    """How one sequence's attention is changed. A layer is numbered by its rank among the attention layers."""

    prompt_length: int
    first_position: int  # Biases and targets apply from this position on.
    # What to add to each span's logits, as a scalar or as [layers, heads].
    biases: Mapping[str, Floats] = field(default_factory=dict)
    # The mass that each span is to get, where NaN changes nothing. A scalar or [layers, heads] holds for every
    # row. [layers, heads, rows] or [batch, layers, heads, rows] holds for the prompt's last rows. The reply's
    # rows keep the bias that was solved for the prompt's last row. Spans with targets must not overlap.
    targets: Mapping[str, Floats] = field(default_factory=dict)
    shifts: Sequence[PositionShift] = ()
    heads: Sequence[tuple[int, int]] | None = None  # Biases and shifts act only in these (layer, head) pairs.

    @property
    def target_rows(self) -> int:
        """The number of last rows of the prompt that have a target of their own."""
        return max((target.shape[-1] for target in self.targets.values() if target.ndim > 2), default=0)

    @property
    def first_target_position(self) -> int:
        """The first position that has a target, which is the prompt's end if none has."""
        if any(target.ndim <= 2 for target in self.targets.values()):
            return self.first_position
        return max(self.first_position, self.prompt_length - self.target_rows)


class Steering:
    """Steers a set of sequences through their forward passes. All their prompts must end in the same pass."""

    def __init__(
        self,
        spans: Mapping[str, Sequence[Range]],
        sequences: Sequence[SequenceSteering],
        rotation: KeyRotation | None = None,
        always_fuse_bias: bool = False,
    ) -> None:
        """Prepare the steering, where `spans` hold indices into the KV cache and `rotation` is needed for shifts.

        Where only the last few rows of a long pass are biased, the layer computes those apart in float32.
        With `always_fuse_bias` they take the same kernel as biased rows in any other pass.
        """
        self._spans = spans
        self._sequences = sequences
        self._rotation = rotation
        self._always_fuse_bias = always_fuse_bias

        # Each span with a target or a bias is a column of the layer's `KeyBias`. Those with a target come first.
        self._target_spans = sorted({span for sequence in sequences for span in sequence.targets})
        biased_spans = {span for sequence in sequences for span in sequence.biases}
        self._columns = [*self._target_spans, *sorted(biased_spans.difference(self._target_spans))]
        self._column_spans = SpanTable({name: spans[name] for name in self._columns})
        self._has_biases = bool(biased_spans)
        self._has_chosen_heads = any(sequence.heads is not None for sequence in sequences)
        self._targets_meet_biases = any(sequence.biases and sequence.targets for sequence in sequences)

        self._layer_ranks: dict[int, int] = {}  # By layer, its index among the attention layers.
        self._tables: dict[tuple[str, torch.device, int], Tensor] = {}
        # By layer, the bias of each prompt's last row, as [batch, heads, sequences, columns].
        self._last_row_biases: dict[int, Tensor] = {}
        self._current_queries: range | None = None
        self._current_edit: LayerEdit | None = None

    def for_pass(self, row_sequences: Sequence[int], positions: Sequence[int]) -> LayerEdit | None:
        """Return the edit for each layer of one forward pass, or None if the pass is not steered.

        For each row of the pass, `row_sequences` gives its sequence and `positions` its place in that sequence.
        """
        if not (self._columns or self._rotation):
            return None
        rows = _PassRows(self._sequences, np.asarray(row_sequences), np.asarray(positions))
        return partial(self._edit_layer, rows)

    def edit_single_sequence(self, call: LayerCall) -> None:
        """Steer a layer's call whose rows are consecutive positions of the only sequence."""
        queries = call.mask.queries
        if queries != self._current_queries:
            self._current_queries = queries
            self._current_edit = self.for_pass([0] * len(queries), queries)
        if self._current_edit:
            self._current_edit(call)

    def _edit_layer(self, rows: "_PassRows", call: LayerCall) -> None:
        rank = self._layer_ranks.setdefault(call.layer, len(self._layer_ranks))
        # The keys move first, so that a target is solved on the logits that the layer will really use.
        if rows.shift_readers:
            call.moves = list(self._moved_keys(rows, call, rank))
        if self._columns and rows.first_biased is not None:
            self._set_bias(rows, call, rank, first_row=0 if self._always_fuse_bias else rows.first_biased)

    def _moved_keys(self, rows: "_PassRows", call: LayerCall, rank: int) -> Iterator[KeyMove]:
        assert self._rotation is not None
        device = call.key.device
        for (span, distance), reader_rows in rows.shift_readers.items():
            readers = reader_rows.as_mask(rows.count, device)[None]
            if self._has_chosen_heads:
                chosen = self._table_for_layer(self._chosen_heads_table, call, rank)
                readers = readers & chosen[:, rows.sequences.on(device)]
            yield from self._rotation.moves(call, self._spans[span], distance, readers, reader_rows.first)

    def _set_bias(self, rows: "_PassRows", call: LayerCall, rank: int, first_row: int) -> None:
        """Set `call.bias` to the given biases plus those solved for targets. Rows before `first_row` have none."""
        device = call.key.device
        members = self._column_spans.members(call.mask.keys, device)
        biases = self._table_for_layer(self._bias_table, call, rank)
        # A solved bias differs between prompts of a batch and between heads. A given one may not.
        batch, heads = call.query.shape[:2] if self._target_spans else biases.shape[:2]
        amounts = members.new_zeros(batch, heads, rows.count, len(self._columns))
        bias = KeyBias(members, amounts, first_row)

        if self._has_biases and rows.prompt:
            amounts[:, :, rows.prompt.on(device)] = biases[:, :, rows.prompt_sequences.on(device)]
        if rows.target_runs:
            if self._targets_meet_biases:
                call.bias = bias  # The target must be reached with the other spans' biases in place.
            self._add_solved_bias(bias, rows, call, rank)
        if self._target_spans and rows.last:
            self._last_row_biases[call.layer] = amounts[:, :, rows.last.on(device)].clone()
        if rows.reply:
            by_sequence = self._last_row_biases[call.layer] if self._target_spans else biases
            amounts[:, :, rows.reply.on(device)] = by_sequence[:, :, rows.reply_sequences.on(device)]
        call.bias = bias

    def _add_solved_bias(self, bias: KeyBias, rows: "_PassRows", call: LayerCall, rank: int) -> None:
        """Add to `bias` whatever gives each row with a target its target mass."""
        table = self._table_for_layer(self._target_table, call, rank)
        targets = table[:, :, rows.target_entries.on(call.key.device)]
        targets = targets.expand(*call.query.shape[:2], len(rows.target_entries), -1)
        run_lengths = [run.stop - run.start for run in rows.target_runs]
        columns = slice(len(self._target_spans))
        for run, run_targets in zip(rows.target_runs, targets.split(run_lengths, dim=2), strict=True):
            bias.amounts[:, :, run, columns] += call.bias_to_reach(run, bias.members[:, columns], run_targets)

    def _table_for_layer(self, build: Callable[[int], np.ndarray], call: LayerCall, rank: int) -> Tensor:
        """Return one layer's part of the table that `build` makes for all layers, given the number of heads.

        A table's last layer also stands for every later one.
        """
        heads = call.query.shape[1]
        key = (build.__name__, call.key.device, heads)
        if key not in self._tables:
            self._tables[key] = torch.from_numpy(build(heads)).to(call.key.device)
        table = self._tables[key]
        return table[min(rank, len(table) - 1)]

    def _chosen_heads_table(self, heads: int) -> NDArray[np.bool_]:
        """Build [layers, heads, sequences], which is true where a sequence's biases and shifts act."""
        named_layers = [layer for sequence in self._sequences for layer, _ in sequence.heads or ()]
        layers = max(named_layers, default=-1) + 2  # The extra layer stands for all the later ones.
        table = np.zeros((layers, heads, len(self._sequences)), dtype=bool)
        for number, sequence in enumerate(self._sequences):
            if sequence.heads is None:
                table[:, :, number] = True
            for layer, head in sequence.heads or ():
                table[layer, head, number] = True
        return table

    def _bias_table(self, heads: int) -> Floats:
        """Build the given biases as [layers, 1, heads or 1, sequences, columns]."""
        given = [np.atleast_2d(bias) for sequence in self._sequences for bias in sequence.biases.values()]
        chosen_heads = self._chosen_heads_table(heads) if self._has_chosen_heads else np.ones((1, 1, 1), bool)
        layers = max(array.shape[0] for array in [chosen_heads, *given])
        width = max(array.shape[1] for array in [chosen_heads, *given])
        table = np.zeros((layers, width, len(self._sequences), len(self._columns)), dtype=np.float32)
        for number, sequence in enumerate(self._sequences):
            for span, bias in sequence.biases.items():
                table[:, :, number, self._columns.index(span)] = _extend_layers(np.atleast_2d(bias), layers)
        table = table.clip(-MAX_BIAS, MAX_BIAS) * _extend_layers(chosen_heads, layers)[..., None]
        return table[:, None]

    def _target_table(self, heads: int) -> Floats:
        """Build the targets as [layers, batch or 1, heads, entries, target spans].

        Each sequence has one entry for each of its `target_rows`, after one that all its earlier rows share.
        """
        shapes = [as_4d(target).shape for sequence in self._sequences for target in sequence.targets.values()]
        batch = max(shape[0] for shape in shapes)
        layers = max(shape[1] for shape in shapes)
        ends = _target_entry_ends(self._sequences)
        table = np.full((layers, batch, heads, ends[-1], len(self._target_spans)), np.nan, dtype=np.float32)
        for sequence, end in zip(self._sequences, ends, strict=True):
            for span, target in sequence.targets.items():
                count = target.shape[-1] if target.ndim > 2 else sequence.target_rows + 1
                table[..., end - count : end, self._target_spans.index(span)] = as_4d(target).swapaxes(0, 1)
        return table


def as_4d(values: Floats) -> Floats:
    """View a bias or a target as [batch, layers, heads, rows], with size 1 on the axes that it lacks."""
    by_row = values if values.ndim > 2 else values[..., None]
    return by_row[(None,) * (4 - by_row.ndim)]


def consecutive_runs(rows: Integers) -> list[slice]:
    """Split ascending row numbers into runs without gaps."""
    if not len(rows):
        return []
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def _extend_layers(by_layer: np.ndarray, layers: int) -> np.ndarray:
    """Repeat an array's last layer until it has `layers` of them."""
    return by_layer[np.minimum(np.arange(layers), len(by_layer) - 1)]


def _target_entry_ends(sequences: Sequence[SequenceSteering]) -> list[int]:
    """Return where each sequence's entries end in the table of targets."""
    return list(accumulate(sequence.target_rows + 1 if sequence.targets else 0 for sequence in sequences))


class _Selection:
    """Indices into one axis of a tensor. They go to a device at most once, and not at all if a slice will do."""

    def __init__(self, indices: Integers) -> None:
        self._indices = indices
        self._by_device: dict[torch.device, slice | Tensor] = {}
        self._masks: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def first(self) -> int:
        return int(self._indices[0])

    def on(self, device: torch.device) -> slice | Tensor:
        """Return an index for tensors on `device`. One index that repeats is selected once, to be broadcast."""
        if device not in self._by_device:
            steps = np.diff(self._indices)
            if (steps == 1).all() or not steps.any():
                self._by_device[device] = slice(self.first, int(self._indices[-1]) + 1)
            else:
                self._by_device[device] = torch.from_numpy(self._indices).to(device)
        return self._by_device[device]

    def as_mask(self, length: int, device: torch.device) -> Tensor:
        """Return a boolean vector of `length` that is true at the indices."""
        if device not in self._masks:
            mask = torch.zeros(length, dtype=torch.bool, device=device)
            mask[self.on(device)] = mask.new_ones(())
            self._masks[device] = mask
        return self._masks[device]


class _PassRows:
    """Sorts the rows of one forward pass by what steering does to them."""

    def __init__(
        self, sequences: Sequence[SequenceSteering], row_sequences: Integers, positions: Integers
    ) -> None:
        def per_row(by_sequence: list[int]) -> Integers:
            return np.array(by_sequence)[row_sequences]

        self.count = len(positions)
        self.sequences = _Selection(row_sequences)
        # The prompt's last row has the offset -1, and the reply's rows have 0 and up.
        offsets = positions - per_row([sequence.prompt_length for sequence in sequences])
        in_prompt = offsets < 0

        biased = positions >= per_row([sequence.first_position for sequence in sequences])
        self.first_biased = int(biased.argmax()) if biased.any() else None
        # These are the biased rows of prompts and of replies, each with the sequences that the rows belong to.
        self.prompt = _Selection(np.flatnonzero(biased & in_prompt))
        self.prompt_sequences = _Selection(row_sequences[biased & in_prompt])
        self.reply = _Selection(np.flatnonzero(biased & ~in_prompt))
        self.reply_sequences = _Selection(row_sequences[biased & ~in_prompt])
        # `last` is each prompt's last row, in the order of the sequences.
        last_rows = np.flatnonzero(offsets == -1)
        self.last = _Selection(last_rows[np.argsort(row_sequences[last_rows])])

        # These are the rows that have a target, and the entry of each in the table of targets.
        self.target_runs: list[slice] = []
        self.target_entries = _Selection(positions[:0])
        if in_prompt.any():
            first_targeted = per_row([sequence.first_target_position for sequence in sequences])
            targeted = in_prompt & (positions >= first_targeted)
            shared_entry_offsets = per_row([-sequence.target_rows - 1 for sequence in sequences])
            entries = per_row(_target_entry_ends(sequences)) + np.maximum(offsets, shared_entry_offsets)
            self.target_runs = consecutive_runs(np.flatnonzero(targeted))
            self.target_entries = _Selection(entries[targeted])

        # Sequences that shift the same span by the same distance share one set of moved keys.
        reads_shift: dict[tuple[str, int], NDArray[np.bool_]] = {}
        for number, sequence in enumerate(sequences):
            for shift in sequence.shifts:
                reads = reads_shift.setdefault((shift.span, shift.distance), np.zeros(self.count, dtype=bool))
                reads |= (row_sequences == number) & (positions >= shift.first_position)
        self.shift_readers = {
            shift: _Selection(np.flatnonzero(reads)) for shift, reads in reads_shift.items() if reads.any()
        }
