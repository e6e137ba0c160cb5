from paddle_resume.formats import verify  # TEMP

check = verify  # TEMP
