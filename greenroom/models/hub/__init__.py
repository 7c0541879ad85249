"""Where models come from: one commit of a Hub repo, or a folder."""
