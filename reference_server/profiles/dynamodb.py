"""Profiles in a DynamoDB table, one item for each pair."""

from collections.abc import Mapping

from botocore.exceptions import BotoCoreError, ClientError

from reference_server.engines.aws.clients import open_client
from reference_server.errors import SetupError
from reference_server.profiles.registry import FORMAT


class DynamoDbStore:
    """Fields are JSON strings, which avoids converting floats to DynamoDB decimals."""

    def __init__(self, table: str, region: str | None) -> None:
        self._table = table
        self._client = open_client("dynamodb", region, attempts=3, timeout_s=3)
        try:
            self.read("en:en")
        except (BotoCoreError, ClientError) as error:
            raise SetupError(
                f"cannot read the DynamoDB table {table!r}: {error}. It must exist, with a "
                'string partition key named "pair"'
            ) from None

    def read(self, pair: str) -> Mapping[str, str]:
        item = self._client.get_item(
            TableName=self._table, Key={"pair": {"S": pair}}, ConsistentRead=True
        ).get("Item", {})
        item.pop("pair", None)
        if (version := int(item.pop("format", {"N": FORMAT})["N"])) != FORMAT:
            raise ValueError(f"the item {pair} has format version {version}; expected {FORMAT}")
        return {field: value["S"] for field, value in item.items()}

    def write(self, pair: str, fields: Mapping[str, str]) -> None:
        values = {field: {"S": text} for field, text in fields.items()}
        values["format"] = {"N": str(FORMAT)}
        self._client.update_item(
            TableName=self._table,
            Key={"pair": {"S": pair}},
            UpdateExpression="SET " + ", ".join(f"#{name} = :{name}" for name in values),
            ConditionExpression="attribute_not_exists(#format) OR #format = :format",
            ExpressionAttributeNames={f"#{name}": name for name in values},
            ExpressionAttributeValues={f":{name}": value for name, value in values.items()},
        )
