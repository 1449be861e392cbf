"""Sequence packing: whole conversations, side by side in samples of one length."""

from bisect import bisect_left, insort

import numpy as np
import torch

from megaloom.data.chat.images import StoredImages, collate_with_images
from megaloom.data.sampling.order import permutation


class PackedConversations(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """The samples depend on nothing but the sequences and the length."""

    group = 1
    """This many sequences in a row always share a sample."""

    def __init__(
        self,
        ids: np.ndarray,
        is_answer: np.ndarray,
        bounds: np.ndarray,
        seq_length: int,
        fingerprint: str,
        images: StoredImages | None = None,
        together: bool = True,
    ) -> None:
        """The sequences lie end to end in the first two. `bounds` has where each starts, and then their total."""
        self._ids, self._is_answer, self._bounds, self._length = ids, is_answer, bounds, seq_length
        self.fingerprint, self.tokens = fingerprint, len(ids)
        self._images, self.collate_fn = images, None if images is None else collate_with_images
        lengths = np.diff(self._bounds[:: self.group])
        homes = pack(lengths, seq_length) if together else permutation(len(lengths), "samples")
        homes = homes.repeat(self.group)
        self._members = np.argsort(homes, kind="stable")
        self._firsts = np.concatenate([[0], np.bincount(homes).cumsum()])

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def __getitem__(self, number: int) -> dict[str, torch.Tensor]:
        number = range(len(self))[number]
        members = self._members[self._firsts[number] : self._firsts[number + 1]]
        tokens, labels, positions = (np.zeros(self._length, np.int64) for _ in range(3))
        loss_mask = np.zeros(self._length, np.float32)
        documents = np.full(self._length, len(members), np.int64)  # The padding is one more.
        start = 0
        for document, member in enumerate(members):
            first, last = self._bounds[member : member + 2]
            stop = start + last - first
            tokens[start:stop], documents[start:stop] = self._ids[first:last], document
            positions[start:stop] = np.arange(stop - start)
            # A conversation's last token predicts nothing.
            labels[start : stop - 1] = self._ids[first + 1 : last]
            loss_mask[start : stop - 1] = self._is_answer[first + 1 : last]
            start = stop
        sample = {
            "tokens": tokens,
            "labels": labels,
            "loss_mask": loss_mask,
            "position_ids": positions,
            "document_ids": documents,
            "padding_mask": documents == len(members),
        }
        tensors = {name: torch.from_numpy(values) for name, values in sample.items()}
        return tensors if self._images is None else tensors | self._images.inputs(members, tensors["tokens"])


class PackedPairs(PackedConversations):
    """The sequences are each pair's prompt with its chosen answer, and then with its rejected one."""

    group = 2

    def __getitem__(self, number: int) -> dict[str, torch.Tensor]:
        sample = super().__getitem__(number)
        return sample | {"answer_ids": sample["document_ids"].where(sample["loss_mask"] > 0, -1)}


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each sequence's sample, by best-fit decreasing: longest first, into the fullest sample with room for it."""
    shuffled = permutation(len(lengths), "ties")  # Or a sample's sequences would be neighbours in their file.
    order = shuffled[np.argsort(-lengths[shuffled], kind="stable")]
    homes, count = np.zeros(len(lengths), np.int64), 0
    with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # Its keys, in order.
    for sequence, length in zip(order, lengths[order].tolist(), strict=True):
        if (place := bisect_left(rooms, length)) == len(rooms):
            room, home, count = capacity, count, count + 1
        else:
            room = rooms[place]
            home = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[place]
        homes[sequence], room = home, room - length
        if room not in with_room:
            insort(rooms, room)
        with_room.setdefault(room, []).append(home)
    # An evaluation may read only the first samples, which must not be the longest conversations.
    return permutation(count, "samples")[homes]
