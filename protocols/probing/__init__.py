"""The pure rule of probing. It also runs inside verl: Python 3.9, and no import from outside."""
