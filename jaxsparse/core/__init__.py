"""What every layer needs: paths, selectors, dtypes, layouts, shardings, checks and messages."""
