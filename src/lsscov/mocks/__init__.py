"""From a source of mocks to a `MockSet` or an `Estimate`."""
