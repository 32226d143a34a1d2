"""Reflexion: try, be judged, reflect, and try afresh."""
