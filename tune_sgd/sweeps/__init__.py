"""`sweep`: Tune with the defaults that these trials want, and a folder that it can go on in."""
