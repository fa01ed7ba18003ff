"""Keeps a frozen backbone's embeddings on the disk, since many runs of a recipe share them."""

import hashlib
import sqlite3
from pathlib import Path

import numpy as np
import torch

from condi.data.pretrained import Frozen

_EMBED = Frozen.embed


def keep_in(folder: Path) -> None:
    """From now on, this process embeds only the inputs that none has embedded before."""
    folder.mkdir(parents=True, exist_ok=True)
    store = sqlite3.connect(folder / "embeddings.sqlite", timeout=600)
    store.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, value BLOB)")

    def embed(frozen: Frozen, batch: torch.Tensor) -> torch.Tensor:
        prefix = f"{frozen.inputs['backbone']} {frozen.precision}".encode()
        seen = batch[:, : -frozen.extra()] if frozen.of == "text" else batch
        keys = [hashlib.sha1(prefix + row.numpy().tobytes()).digest() for row in seen]
        query = f"SELECT * FROM rows WHERE key IN ({', '.join('?' * len(keys))})"
        found = dict(store.execute(query, keys))
        if new := [row for row, key in enumerate(keys) if key not in found]:
            values = (x.numpy().tobytes() for x in _EMBED(frozen, batch[new]))
            found |= (rows := dict(zip([keys[row] for row in new], values, strict=True)))
            with store:
                store.executemany("INSERT OR IGNORE INTO rows VALUES (?, ?)", rows.items())
        return torch.from_numpy(np.stack([np.frombuffer(found[key], np.float32) for key in keys]))

    Frozen.embed = embed
