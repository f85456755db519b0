"""Tests of softmax, log_softmax and logsumexp."""
