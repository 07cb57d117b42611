import * as vscode from "vscode";
import { asFailure } from "../../failure";
import { type Address, addressKey } from "../../node/run/address";
import { ProbeClient } from "../../node/run/client";

/** Probes' tokens, by address, in VS Code's secret storage and so never in launch.json. */
export class Tokens {
  constructor(private readonly secrets?: vscode.SecretStorage) {}

  /** With a token that the probe has just accepted. Asks for one if need be. */
  async complete(url: string): Promise<Address | undefined> {
    const key = `token ${addressKey(url)}`;
    const kept = await this.secrets?.get(key);
    try {
      if (kept) return await tried({ url, token: kept });
    } catch (error) {
      // Each process makes a new token, and a tunnel's port outlives many.
      if (!["wrong-token", "wrong-certificate"].includes(asFailure(error).code)) throw error;
      await this.secrets?.delete(key);
    }
    const token = await vscode.window.showInputBox({
      title: "Attach by Address",
      prompt: "The token from the run's endpoint file. It is kept in secret storage",
      password: true,
      ignoreFocusOut: true,
    });
    if (!token) return undefined;
    const address = await tried({ url, token });
    await this.secrets?.store(key, token);
    return address;
  }
}

async function tried(address: Address): Promise<Address> {
  (await ProbeClient.connect(address)).close();
  return address;
}
