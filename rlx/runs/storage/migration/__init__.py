"""Reads run directories of earlier formats. Only `upgrade_config_file` writes anything."""
