"""The verdict and the HTML report."""
