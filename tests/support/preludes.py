"""Code for a forked server to run first. See `Server`."""

# A queued stream holds back its status for 3 s, in case it is refused. This spares that wait.
EARLY_STATUS = "from denoised.api import exchange; exchange._HOLD_STATUS_SECONDS = 0"
