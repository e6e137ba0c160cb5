# ruff: noqa  # TEMP
from paddle_resume.formats.stock import STOCK as STOCK  # TEMP
from paddle_resume.formats.stock import StockCheckpoint as StockCheckpoint  # TEMP
from pathlib import Path
from paddle_resume.errors import DamagedCheckpointError

open_stock = STOCK.open  # TEMP


def check_stock(path: Path, *, thoroughly: bool = True) -> None:  # TEMP
    if fault := STOCK.describe(path).fault:
        raise fault
    if thoroughly and (problem := STOCK.verify(path).obstacle):
        raise DamagedCheckpointError(problem)
