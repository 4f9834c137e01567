"""What `adapt` needs of torch's private API. Importing these modules loads Dynamo."""
