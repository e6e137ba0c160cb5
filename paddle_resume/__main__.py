import sys

from paddle_resume.cli import main

sys.exit(main())
