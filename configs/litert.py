_base_ = ["_base_/program.py"]

backend_config = dict(type="litert")
