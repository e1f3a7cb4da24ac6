"""The persistence ports on DynamoDB, SQS, S3 and Secrets Manager."""

from pathlib import Path

# Pruned botocore models and Amazon's CA bundle. The layer build creates it; a source checkout has none.
OPTIMIZED_DATA_DIRECTORY = Path(__file__).with_name("optimized")

FAKE_KEY = "test"  # the credentials and region of an emulator
LOCAL_REGION = "us-east-1"
