"""The translator mock: a mock of the AWS translator tiers, on which scenarios run hedge tests."""
