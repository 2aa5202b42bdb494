"""The mathematics: operator descriptions and tensor expressions. Knows no target and no schedule."""
