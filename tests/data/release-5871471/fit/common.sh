MODEL=${MODEL:-Qwen/Qwen2.5-3B-Instruct}
DATA=${DATA:-sums.parquet}
