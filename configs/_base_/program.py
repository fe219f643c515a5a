# For backends that build from a PyTorch program. The backend adds the file's extension.
ir_config = dict(save_file="end2end")
