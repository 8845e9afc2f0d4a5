"""A stand-in for the options of nvidia-smi that set a GPU. It acts on the cards of the stand-in NVML library."""

import argparse
import os

from gpus import Host

parser = argparse.ArgumentParser()
for option in ("-i", "-pl", "-lgc", "-lmc"):
    parser.add_argument(option)
for option in ("-rgc", "-rmc"):
    parser.add_argument(option, action="store_true")
asked, host = parser.parse_args(), Host.at(os.environ["FAKE_NVML"])
cards = {card.uuid.decode(): card for card in host.cards[: host.count]}
for card in [cards[uuid] for uuid in asked.i.split(",")] if asked.i else cards.values():
    if asked.pl:
        assert card.low_mw <= float(asked.pl) * 1e3 <= card.high_mw
        card.limit_mw = round(float(asked.pl) * 1e3)
    for field, lock, reset in (("lock_mhz", asked.lgc, asked.rgc), ("memory_lock_mhz", asked.lmc, asked.rmc)):
        if lock or reset:
            setattr(card, field, int(lock.split(",")[1]) if lock else 0)
