"""Code shared by Mining and MicroRTS: µRTS unit types, observation planes and rendering."""
