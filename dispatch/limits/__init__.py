"""Quotas: how many calls may work at once, how many a minute, and who goes next."""
