"""The translator tiers that run on AWS, through boto3."""
