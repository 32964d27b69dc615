// The hedged translator tiers, on the AWS SDK with its default settings. Bedrock's client uses
// HTTP/2. The primary's prompt asks for JSON, names a second language and holds earlier sentences.
import { setTimeout as sleep } from "node:timers/promises";
import {
  BedrockRuntimeClient,
  ConverseCommand,
  ConverseStreamCommand,
} from "@aws-sdk/client-bedrock-runtime";
import { TranslateClient, TranslateTextCommand } from "@aws-sdk/client-translate";

const HEDGE_DELAY_MS = 500;
const bedrock = new BedrockRuntimeClient();
const amazonTranslate = new TranslateClient();
const languageNames = new Intl.DisplayNames("en", { type: "language" });

async function callSonnet({ text, language, history }, abortSignal) {
  const instructions =
    "Leave references to French places as they are. " +
    `Output language: ${languageNames.of(language)}. ` +
    'Reply with JSON only: {"emotion": "...", "translation": "..."}';
  const prompt = `Earlier sentences: ${history.join(" ")}\nTranslate this one: ${text}`;
  const command = new ConverseStreamCommand({
    modelId: "us.anthropic.claude-sonnet-4-6",
    system: [{ text: instructions }],
    messages: [{ role: "user", content: [{ text: prompt }] }],
  });
  const events = await Array.fromAsync((await bedrock.send(command, { abortSignal })).stream);
  const json = events.map((event) => event.contentBlockDelta?.delta.text ?? "").join("");
  return JSON.parse(json).translation;
}

async function callNova({ text, language }, abortSignal) {
  const schema = { type: "object", properties: { caption: { type: "string" } } };
  const command = new ConverseCommand({
    modelId: "us.amazon.nova-2-lite-v1:0",
    system: [{ text: `Translate into ${languageNames.of(language)}.` }],
    messages: [{ role: "user", content: [{ text }] }],
    toolConfig: {
      tools: [{ toolSpec: { name: "submit", inputSchema: { json: schema } } }],
      toolChoice: { tool: { name: "submit" } },
    },
  });
  const { output } = await bedrock.send(command, { abortSignal });
  return output.message.content[0].toolUse.input.caption;
}

async function callTranslate({ text, language }, abortSignal) {
  const input = { Text: text, SourceLanguageCode: "en", TargetLanguageCode: language };
  const output = await amazonTranslate.send(new TranslateTextCommand(input), { abortSignal });
  return output.TranslatedText;
}

const TIERS = { SONNET: callSonnet, NOVA: callNova, AWS_TRANSLATE: callTranslate };

/** Returns the first non-empty translation and its tier, and aborts the other tiers. */
export async function translate(request) {
  const controller = new AbortController();
  const attempts = Object.entries(TIERS).map(async ([translationStatus, callTier], index) => {
    await sleep(index * HEDGE_DELAY_MS, undefined, { signal: controller.signal });
    const translatedText = (await callTier(request, controller.signal)).trim();
    if (!translatedText) throw new Error(`${translationStatus} returned empty text`);
    return { translatedText, translationStatus };
  });
  try {
    return await Promise.any(attempts);
  } catch {
    return { translatedText: "", translationStatus: "NOBODY" };
  } finally {
    controller.abort();
  }
}
