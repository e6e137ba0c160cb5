from paddle_resume.formats.stock.stock_files import arrays_in as arrays_in  # TEMP
from paddle_resume.formats.stock.stock_files import tensor_files as tensor_files  # TEMP
