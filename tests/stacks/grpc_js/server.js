// A conforming server on grpc-js. The loader's defaults rename fields to camelCase, and reflection
// serves those names. Usage: node server.js PORT PROTO_PATH FINGERPRINTS_PATH
import { readFileSync } from "node:fs";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import { ReflectionService } from "@grpc/reflection";
import { translate } from "./translator.js";

const SAMPLES_PER_MS = 16;
const FRAME_SAMPLES = 160;
const PAUSE_FRAMES = 60;
const MAX_UTTERANCE_FRAMES = 1200;
const MIN_AMPLITUDE = 1e-4;
const MIN_SPEECH_DYNAMIC_RANGE = 3;

const [port, protoPath, fingerprintsPath] = process.argv.slice(2);
const fingerprints = Object.entries(JSON.parse(readFileSync(fingerprintsPath, "utf8"))).map(
  ([text, hex]) => ({ text, bytes: Buffer.from(hex, "hex") }),
);

const createFrame = () => ({ sampleCount: 0, min: Infinity, max: -Infinity });

/** The mock recogniser: finds utterances by amplitude, and their words by a clip's fingerprint. */
class Recogniser {
  #onUtterance;
  #sampleCount = 0;
  #utteranceCount = 0;
  #frame = createFrame();
  #silentFrameCount = 0;
  #activeFrames = [];
  #chunks = [];

  constructor(onUtterance) {
    this.#onUtterance = onUtterance;
  }

  addAudio({ pcm = Buffer.alloc(0), ptsStartMs = "0", ptsEndMs = "0" }) {
    const hasPts = ptsStartMs !== "0" || ptsEndMs !== "0";
    // A Number would round an int64 above 2 ** 53.
    const originMs = BigInt(hasPts ? ptsStartMs : Math.floor(this.#sampleCount / SAMPLES_PER_MS));
    const getTimeMs = (index) => String(originMs + BigInt(Math.floor(index / SAMPLES_PER_MS)));
    this.#chunks.push(pcm);
    for (let index = 0; index < pcm.length >> 2; index++, this.#sampleCount++) {
      const frame = this.#frame;
      const sample = pcm.readFloatLE(index * 4);
      if (frame.sampleCount++ === 0) frame.startMs = getTimeMs(index);
      frame.min = Math.min(frame.min, sample);
      frame.max = Math.max(frame.max, sample);
      if (frame.sampleCount === FRAME_SAMPLES) this.#finishFrame(getTimeMs(index));
    }
  }

  commitUtterance() {
    const frames = this.#activeFrames.splice(0);
    const pcm = Buffer.concat(this.#chunks);
    this.#chunks = this.#chunks.slice(-1); // it may hold the start of the next utterance
    const amplitudes = frames.map((frame) => frame.max - frame.min).sort((a, b) => a - b);
    const getQuantile = (fraction) => amplitudes[Math.floor(fraction * amplitudes.length)];
    const isSpeech = getQuantile(0.9) > MIN_SPEECH_DYNAMIC_RANGE * getQuantile(0.1);
    if (!isSpeech) return;
    const texts = fingerprints
      .map(({ text, bytes }) => ({ text, offset: pcm.indexOf(bytes) }))
      .filter(({ offset }) => offset >= 0)
      .sort((a, b) => a.offset - b.offset);
    this.#chunks = [];
    this.#onUtterance({
      sourceText: texts.map(({ text }) => text).join(" ") || `Utterance ${++this.#utteranceCount}.`,
      srcPtsStartMs: frames[0].startMs,
      srcPtsEndMs: frames.at(-1).endMs,
    });
  }

  #finishFrame(endMs) {
    const frame = { ...this.#frame, endMs };
    this.#frame = createFrame();
    if (frame.max - frame.min > MIN_AMPLITUDE) {
      this.#activeFrames.push(frame);
      this.#silentFrameCount = 0;
      if (this.#activeFrames.length === MAX_UTTERANCE_FRAMES) this.commitUtterance();
    } else if (++this.#silentFrameCount % PAUSE_FRAMES === 0) {
      this.commitUtterance();
    }
  }
}

function translateStream(call) {
  let config;
  let isEnded = false;
  let sentencesWritten = Promise.resolve();
  const history = [];
  const recogniser = new Recogniser((utterance) => {
    const text = utterance.sourceText;
    const result = translate({ text, language: config.tgtLang, history: history.slice(-2) });
    history.push(text);
    sentencesWritten = sentencesWritten.then(async () =>
      call.write({ sentence: { ...utterance, ...(await result) } }),
    );
  });

  function endStream() {
    if (isEnded) return;
    isEnded = true;
    recogniser.commitUtterance();
    sentencesWritten.then(() => call.end());
  }

  call.on("end", endStream);
  call.on("data", (request) => {
    if (isEnded) return;
    if (request.config) {
      config ??= request.config;
    } else if (!config) {
      isEnded = true;
      call.emit("error", { code: grpc.status.FAILED_PRECONDITION, details: "expected config" });
    } else if (request.control?.end) {
      endStream();
    } else if (request.control?.flush) {
      recogniser.commitUtterance();
    } else if (!request.control) {
      recogniser.addAudio(request.audioChunk ?? { pcm: request.audio });
    }
  });
}

const definition = loadSync(protoPath, { longs: String });
const server = new grpc.Server();
server.addService(definition["acme.speech.v2.TranslationService"], { translateStream });
new ReflectionService(definition).addToServer(server);
server.bindAsync(`127.0.0.1:${port}`, grpc.ServerCredentials.createInsecure(), (error) => {
  if (error) throw error;
});
