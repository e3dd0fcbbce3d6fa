// Asks a gateway about an image, and prints the answer as it comes. See docs/clients.md.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

import * as grpc from "@grpc/grpc-js";
import { loadSync, type MessageTypeDefinition } from "@grpc/proto-loader";

import type { ProtoGrpcType } from "./generated/gateway.js";
import type { GenerateResponse__Output } from "./generated/mmstitch/v1/GenerateResponse.js";
import type { GatewayServiceClient } from "./generated/mmstitch/v1/GatewayService.js";
import type { Image } from "./generated/mmstitch/v1/Image.js";

// The gateway's --max-request-bytes. A larger request then fails here, before it is uploaded.
const MAX_REQUEST_BYTES = 256 * 2 ** 20;
const TIMEOUT_MS = 300_000;

// These options must be those with which package.json generates the types.
const protos = loadSync("mmstitch/v1/gateway.proto", {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: String,
  enums: String,
  defaults: true,
  oneofs: true,
});
const { GatewayService } = (grpc.loadPackageDefinition(protos) as unknown as ProtoGrpcType).mmstitch.v1;

const { Status, ErrorInfo } = loadSync(fileURLToPath(new URL("errors.proto", import.meta.url)), {
  defaults: true,
}) as {
  Status: MessageTypeDefinition<object, { details: { typeUrl: string; value: Buffer }[] }>;
  ErrorInfo: MessageTypeDefinition<object, { reason: string; domain: string }>;
};

/** Makes a client. Keep one for all calls. */
function connect(): GatewayServiceClient {
  const address = process.env.MMSTITCH_GATEWAY || "127.0.0.1:8001";
  const authority = process.env.MMSTITCH_GATEWAY_TLS_CA;
  const credentials = authority
    ? grpc.credentials.createSsl(readFileSync(authority))
    : grpc.credentials.createInsecure();
  return new GatewayService(address, credentials, {
    "grpc.max_send_message_length": MAX_REQUEST_BYTES,
  });
}

/** Streams the answer to standard output. */
async function generate(gateway: GatewayServiceClient, image: Image, question: string) {
  const metadata = new grpc.Metadata();
  if (process.env.MMSTITCH_API_KEY) {
    metadata.set("authorization", `Bearer ${process.env.MMSTITCH_API_KEY.trim()}`);
  }
  const message = { role: "user", parts: [{ imageIndex: 0 }, { text: question }] };
  const stream: AsyncIterable<GenerateResponse__Output> = gateway.generate(
    {
      prompt: { chat: { messages: [message] } },
      images: [image],
      sampling: { maxTokens: 64, temperature: 0 },
    },
    metadata,
    { deadline: Date.now() + TIMEOUT_MS },
  );
  for await (const { delta, summary } of stream) {
    if (delta) {
      process.stdout.write(delta.text);
    } else if (summary) {
      process.stdout.write("\n");
      console.error(`${summary.completionTokens} tokens, cache: ${summary.images[0].tier}`);
    }
  }
}

function isCallError(error: unknown): error is grpc.ServiceError {
  return error instanceof Error && "metadata" in error;
}

/** The gateway's reason for an error, such as OVERLOADED. An error of gRPC itself has none. */
function reason(error: grpc.ServiceError): string | undefined {
  const [status] = error.metadata.get("grpc-status-details-bin");
  if (!Buffer.isBuffer(status)) return undefined;
  return Status.deserialize(status)
    .details.filter((detail) => detail.typeUrl.endsWith("/google.rpc.ErrorInfo"))
    .map((detail) => ErrorInfo.deserialize(detail.value))
    .find((info) => info.domain === "mmstitch")?.reason;
}

/** Names the image by its hash, and sends its bytes only if the cache lacks it. */
async function ask(gateway: GatewayServiceClient, data: Buffer, question: string) {
  const sha256 = createHash("sha256").update(data).digest("hex");
  try {
    await generate(gateway, { sha256 }, question);
  } catch (error) {
    if (!isCallError(error) || reason(error) !== "UNKNOWN_IMAGE") throw error;
    console.error(`uploading ${data.length} bytes`);
    await generate(gateway, { data }, question);
  }
}

function describe(error: grpc.ServiceError): string {
  const why = reason(error);
  if (why) return `${why}: ${error.details}`;
  // With the reason OVERLOADED, this code means "try again". Without one, that cannot help.
  if (error.code === grpc.status.RESOURCE_EXHAUSTED) return `too large: ${error.details}`;
  return error.message;
}

const [file, question] = process.argv.slice(2);
if (process.argv.length !== 4) {
  console.error("usage: node ask.js IMAGE QUESTION");
  process.exit(2);
}
const gateway = connect();
try {
  await ask(gateway, readFileSync(file), question);
} catch (error) {
  console.error(isCallError(error) ? describe(error) : String(error));
  process.exitCode = 1;
} finally {
  gateway.close();
}
