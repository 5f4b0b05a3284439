"""Runs recorded replies through a real proxy: each as it is, and as the stall that is left without its output.

    runner -> proxy -> an upstream that plays the recording

It shares no reader with the proxy, whose work it has to judge.
"""
