import random
from collections import Counter

import datasets
import numpy as np
import paddle

from tests.kit import hosted

PretrainingSampler = hosted.module("utils.batch_sampler").DistributedBatchSampler


def sample(index, noisy=False):
    x = np.random.RandomState(index).randn(4).astype("float32")
    labels = x[:1] * x[1:2]
    if noisy:
        x += np.float32(0.1 * (random.random() + np.random.rand()))
    return {"x": x, "labels": labels, "index": index}


class Points(paddle.io.Dataset):
    def __init__(self, length=22, noisy=False):
        self.length, self.noisy, self.reads = length, noisy, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        return sample(index, self.noisy)


class Tokens(Points):
    def __getitem__(self, index):
        tokens = np.random.RandomState(index).randint(1, 32, 9)
        return {"input_ids": tokens[:-1], "labels": tokens[1:], "index": index}


class Sequences(Tokens):
    """The host cuts every input along the sequence."""

    def __getitem__(self, index):
        return super().__getitem__(index) | {"index": np.full(8, index)}


class Stream(paddle.io.IterableDataset):
    """Split between workers, and in another order each time that this object is iterated."""

    def __init__(self, length=22, noisy=False):
        self.length, self.noisy, self.passes, self.reads = length, noisy, 0, []

    def order(self):
        worker = paddle.io.get_worker_info()
        order = np.random.RandomState(self.passes).permutation(self.length).tolist()
        return order[worker.id :: worker.num_workers] if worker else order

    def __iter__(self):
        for index in self.order():
            self.reads.append(index)
            yield sample(index, self.noisy)
        self.passes += 1


class Stateful(Stream):
    """Turns to its next pass by itself when it runs out."""

    position = 0

    def __iter__(self):
        for index in self.order()[self.position :]:
            self.reads.append(index)
            self.position += 1
            yield sample(index, self.noisy)
        self.passes, self.position = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, state):
        self.passes, self.position = state["passes"], state["position"]


class Restarting(Stateful):
    """Starts over on every iteration, but for the first after a load. Its state stays at the end."""

    loaded = False

    def __iter__(self):
        self.position, self.loaded = self.position * self.loaded, False
        for index in self.order()[self.position :]:
            self.position += 1
            yield sample(index, self.noisy)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loaded = True


def collate(samples):
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def noisy_collate(samples):
    batch = collate(samples)
    batch["x"] += np.float32(0.1 * (random.random() + np.random.rand()))
    return batch


class InPlaceSampler(paddle.io.BatchSampler):
    """Each epoch shuffles the last one's order, with the global generator, and goes on drawing."""

    def __init__(self, dataset, batch_size, rank, world):
        self.indices, self.batch_size = list(range(len(dataset)))[rank::world], batch_size

    def __len__(self):
        return -(-len(self.indices) // self.batch_size)

    def __iter__(self):
        np.random.shuffle(self.indices)
        for start in range(0, len(self.indices), self.batch_size):
            batch = self.indices[start : start + self.batch_size]
            yield random.sample(batch, len(batch))


def make_sampler(kind, dataset, args):
    dataset = [] if dataset is None else dataset  # with --distributed_dataloader
    size, drop = args.per_device_train_batch_size, args.dataloader_drop_last
    ranks = {"num_replicas": args.dataset_world_size, "rank": args.dataset_rank}
    return {
        "paddle": lambda: paddle.io.DistributedBatchSampler(dataset, size, shuffle=True, drop_last=drop, **ranks),
        "pretraining": lambda: PretrainingSampler(dataset, size, drop_last=drop, **ranks),
        "random": lambda: paddle.io.BatchSampler(dataset, shuffle=True, batch_size=size, drop_last=drop),
        "unknown": lambda: InPlaceSampler(dataset, size, args.dataset_rank, args.dataset_world_size),
    }[kind]()


class ReadOnce(Stateful):
    def __iter__(self):
        for index in self.order()[self.position :]:
            self.position += 1
            yield sample(index, self.noisy)


class HuggingFace(paddle.io.IterableDataset):
    """It goes back to a loaded state whenever it is iterated."""

    def __init__(self, length=22, noisy=False):
        self.rows, self.noisy = datasets.Dataset.from_dict({"index": range(length)}).to_iterable_dataset(), noisy
        self.state_dict, self.load_state_dict = self.rows.state_dict, self.rows.load_state_dict

    def __iter__(self):
        return (sample(row["index"], self.noisy) for row in self.rows)


def trained(hops):
    """The samples of each optimizer step. A hop is a run's result on each data rank; it resumed the one before."""
    ends = [hop[0].first_step for hop in hops[1:]] + [hops[-1][0].steps[-1][0]]
    return [
        [index for result in hop for done, batch in result.batches if done == step for index in batch]
        for hop, end in zip(hops, ends, strict=True)
        for step in range(hop[0].first_step, end)
    ]


def assert_each_once(steps, length, global_batch, drop_last=False):
    """`steps` are one epoch. Only the last may be padded, and less than one may be dropped."""
    counts = Counter(index for step in (steps if drop_last else steps[:-1]) for index in step)
    assert set(counts.values()) == {1}
    if drop_last:
        assert 0 <= length - len(counts) < global_batch
    else:
        assert len(counts) < length
        assert len(steps[-1]) <= global_batch
        assert counts.keys() | steps[-1] == set(range(length))
