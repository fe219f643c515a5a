// The other end of onnxruntime_web.py: node onnxruntime_web.cjs PACKAGE OPTIONS FOLDER MODEL [DATA...]
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const { createRequire } = require("node:module");

const [packageFolder, options, folder, model, ...dataFiles] = process.argv.slice(2);
const ARRAYS = {
  bool: Uint8Array,
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

globalThis.console = new console.Console(process.stderr); // stdout is for the replies

function read(count) {
  const bytes = new Uint8Array(count);
  for (let done = 0; done < count; ) {
    const more = fs.readSync(0, bytes, done, Math.min(count - done, 2 ** 30));
    if (more === 0) process.exit(); // Python has closed the session
    done += more;
  }
  return bytes;
}

function write(bytes) {
  for (let done = 0; done < bytes.length; ) done += fs.writeSync(1, bytes, done);
}

function receive(ort) {
  const line = [];
  while (line.at(-1) !== 10) line.push(read(1)[0]);
  const { tensors } = JSON.parse(Buffer.from(line).toString());
  const buffers = tensors.map(({ bytes }) => read(bytes).buffer);
  return tensors.map(({ type, dims }, i) => new ort.Tensor(type, new ARRAYS[type](buffers[i]), dims));
}

function send(fields, outputs = []) {
  const tensors = outputs.map(({ type, dims, data }) => ({ type, dims, bytes: data.byteLength }));
  write(Buffer.from(`${JSON.stringify({ ...fields, tensors })}\n`));
  for (const { data } of outputs) write(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
}

async function serve() {
  const ort = createRequire(path.join(packageFolder, "package.json"))("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  const load = (name) => fs.readFileSync(path.join(folder, name));
  const session = await ort.InferenceSession.create(load(model), {
    ...JSON.parse(options),
    executionProviders: ["wasm"],
    externalData: dataFiles.map((name) => ({ path: name, data: load(name) })),
    logSeverityLevel: 4, // what matters is thrown
  });
  send({});
  for (;;) {
    try {
      const feeds = receive(ort).map((tensor, i) => [session.inputNames[i], tensor]);
      const outputs = await session.run(Object.fromEntries(feeds));
      send({}, session.outputNames.map((name) => outputs[name]));
    } catch (error) {
      // After a trap, or a C++ exception that got out as a number, the module's memory is spoilt.
      if (error instanceof WebAssembly.RuntimeError || !(error instanceof Error)) throw error;
      send({ error: error.message, fatal: false });
    }
  }
}

serve().catch((error) => send({ error: error.message ?? `exception ${error}`, fatal: true }));
