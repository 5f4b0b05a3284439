"""`unstall demo`: the real proxy before a scripted upstream, with no model and no key."""
