// Greedy search for a padded batch in transformers.js.
import { readFileSync } from "node:fs";
import { AutoModelForAudioTextToText, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM, Tensor } from "@huggingface/transformers";

const toTensor = (rows) => new Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);

async function generate({ folder, inputs, new: count, start, dtype, media }) {
  const forMedia = media && (media.pixel_values ? AutoModelForImageTextToText : AutoModelForAudioTextToText);
  const model = await (forMedia ?? (start === null ? AutoModelForCausalLM : AutoModelForSeq2SeqLM)).from_pretrained(folder, { dtype });
  const tensors = Object.fromEntries(Object.entries(inputs).map(([name, rows]) => [name, toTensor(rows)]));
  for (const [name, { type, values, shape }] of Object.entries(media ?? {})) {
    const flat = values.flat(Infinity);
    tensors[name === "input_features" ? "audio_values" : name] = new Tensor(type, type === "int64" ? flat.map(BigInt) : flat, shape);
  }
  const sequences = await model.generate({ ...tensors, max_new_tokens: count });
  return sequences.tolist().map((row) => row.slice(-count).map(Number));
}

const results = [];
for (const job of JSON.parse(readFileSync(0, "utf8"))) results.push(await generate(job).catch(String));
console.log(JSON.stringify(results));
