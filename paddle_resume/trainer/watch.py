from paddle_resume.trainer.interruptions import Watch as Watch  # TEMP
