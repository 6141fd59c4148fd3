"""`mishaps.py MOUNT ORIGIN`: a script that meets trouble, and prints what it got through."""

import gc
import multiprocessing
import signal
import sys
import weakref

import setups
from torch.utils import data


class TimeIsUp(Exception):
    pass


def time_is_up(*_):
    raise TimeIsUp


class Failing(setups.Folder):
    def __getitem__(self, index):
        raise KeyError("no such sample")


class Touchy(setups.Folder):
    """Trips whoever looks at it more closely than a sequential loader does."""

    def __init__(self, size, trip):
        super().__init__(size)
        self.trip = trip

    def __len__(self):
        self.trip()
        return super().__len__()


def count(dataset, **options):
    return sum(len(names) for names, _ in data.DataLoader(dataset, 8, **options))


def abandon_an_epoch():
    gc.disable()
    dataset = setups.Folder(200)
    alive = weakref.ref(dataset)
    next(iter(data.DataLoader(dataset, 8, shuffle=True, num_workers=1)))
    del dataset
    print("left behind:", multiprocessing.active_children(), alive())


def fail_in_a_worker():
    try:
        count(Failing(20), num_workers=1)
    except KeyError as error:
        print("raised:", "no such sample" in str(error))


def be_signalled_inside_the_hook():
    signal.signal(signal.SIGALRM, time_is_up)
    try:
        count(Touchy(20, lambda: signal.raise_signal(signal.SIGALRM)), sampler=range(20))
    except TimeIsUp:
        print("time is up")


abandon_an_epoch()
fail_in_a_worker()
be_signalled_inside_the_hook()
setups.ROOT = sys.argv[2]
print("from the origin:", count(setups.Folder(30)), count(setups.Folder(31)))
print("hook broken:", count(Touchy(20, lambda: 1 / 0), sampler=range(20)), count(setups.Folder(9)))
