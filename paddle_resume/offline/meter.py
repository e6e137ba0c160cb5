from paddle_resume.formats.base import Advance as Advance  # TEMP
from paddle_resume.formats.base import Meter as Meter  # TEMP
from paddle_resume.formats.base import silent as silent  # TEMP
