from paddle_resume.data.loader import keep_epoch_end as like_before  # TEMP
from paddle_resume.data.loader import refit_epoch_end as refitted  # TEMP

__all__ = ["like_before", "refitted"]
