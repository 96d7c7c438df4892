// Greedy search for a padded batch in transformers.js.
import { readFileSync } from "node:fs";
import { AutoModelForCausalLM, AutoModelForSeq2SeqLM, Tensor } from "@huggingface/transformers";

const toTensor = (rows) => new Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);

async function generate({ folder, inputs, new: count, start, dtype }) {
  const model = await (start === null ? AutoModelForCausalLM : AutoModelForSeq2SeqLM).from_pretrained(folder, { dtype });
  const tensors = Object.fromEntries(Object.entries(inputs).map(([name, rows]) => [name, toTensor(rows)]));
  const sequences = await model.generate({ ...tensors, max_new_tokens: count });
  return sequences.tolist().map((row) => row.slice(-count).map(Number));
}

const results = [];
for (const job of JSON.parse(readFileSync(0, "utf8"))) results.push(await generate(job).catch(String));
console.log(JSON.stringify(results));
