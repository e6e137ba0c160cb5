from paddle_resume.data.samplers import StockOrderSampler as InheritedSampler  # TEMP
from paddle_resume.data.samplers import StockSettings as Inherited  # TEMP

__all__ = ["Inherited", "InheritedSampler"]
