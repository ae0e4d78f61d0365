"""The hyperparameter search of `rlx tune`. Start reading at search.py."""
