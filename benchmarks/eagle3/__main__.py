"""Trains a small EAGLE-3 head on the CPU, for a model that the tuned kernels run."""

import argparse
import time
from pathlib import Path

import torch

from benchmarks.eagle3.corpus import Chat, write_chats
from benchmarks.eagle3.training import Training, target_layers
from splitserve.config import Config
from splitserve.models.checkpoint import fetch_checkpoint
from splitserve.models.spec import load_spec


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.eagle3", description=__doc__)
    parser.add_argument("--model", default=Config().model)
    parser.add_argument("--out", type=Path, required=True, help="the head's folder")
    parser.add_argument(
        "--chats", type=Path, required=True, help="a folder for the model's text; runs add to it"
    )
    parser.add_argument("--write-minutes", type=float, default=30)
    parser.add_argument("--train-minutes", type=float, default=30)
    arguments = parser.parse_args()
    folder = fetch_checkpoint(arguments.model, None)
    spec = load_spec(folder)

    arguments.chats.mkdir(parents=True, exist_ok=True)
    if arguments.write_minutes:
        seed, end_s = time.time_ns(), time.monotonic() + 60 * arguments.write_minutes
        kept_layers = (*target_layers(spec), spec.layers)
        written = write_chats(folder, spec, kept_layers, torch.get_num_threads(), seed)
        for number, chat in enumerate(written):
            torch.save(vars(chat), arguments.chats / f"{seed}-{number}.pt")
            if time.monotonic() > end_s:
                break
    chats = [Chat(**torch.load(path)) for path in sorted(arguments.chats.glob("*.pt"))]
    tokens = sum(len(chat.tokens) - chat.answer_start for chat in chats)
    print(f"{len(chats):,} chats, with {tokens:,} tokens of answers", flush=True)

    training = Training(folder, spec, chats)
    training.run(arguments.train_minutes)
    training.save(arguments.out)
    print(f"first, second and third drafts that are right: {training.agreement()}")
    print(f"after a hand-off: {training.agreement(is_handed_off=True)}")


if __name__ == "__main__":
    main()
